// fmt's out-of-line code, compiled once from its installed headers.
#include <fmt/format-inl.h>

// format.h declares these extern, so using them does not instantiate them.
template char fmt::detail::decimal_point_impl<char>(locale_ref);
template fmt::detail::thousands_sep_result<char> fmt::detail::thousands_sep_impl<char>(locale_ref);
