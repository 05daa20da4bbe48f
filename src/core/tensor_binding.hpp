// The C++ half of python/billfish/_binding.py. A binding reads torch tensors and settings in order, checks
// their shapes, fills the public structs and calls a public C entry.
//
// A binding cannot allocate torch's memory. When it needs an output, a workspace or a copy of an input, it
// throws a request, and Python calls it again with that. So it must write nothing before its last request.
#pragma once

#include <fmt/ranges.h>  // sizes print as "[2, 3]", which is also their JSON

#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/arguments.hpp"

namespace billfish::binding {

using Sizes = std::span<const int64_t>;
using SizeList = std::initializer_list<int64_t>;
using Words = std::initializer_list<std::string_view>;

// Dtypes go by torch's names, which are also what messages should say.
inline constexpr std::string_view kBfloat16 = "torch.bfloat16";
inline constexpr std::string_view kFloat32 = "torch.float32";
inline constexpr std::string_view kFloat8 = "torch.float8_e4m3fn";
inline constexpr std::string_view kE8m0 = "torch.float8_e8m0fnu";
inline constexpr std::string_view kFloat4Pairs = "torch.float4_e2m1fn_x2";
inline constexpr std::string_view kInt8 = "torch.int8";
inline constexpr std::string_view kUint8 = "torch.uint8";
inline constexpr std::string_view kInt32 = "torch.int32";
inline constexpr std::string_view kInt64 = "torch.int64";

// Python's names for the values of the public enums, for Arguments::choice.
inline constexpr std::array<std::string_view, 7> kGatings{"swiglu",     "gpt_oss", "step", "geglu",
                                                          "geglu_tanh", "situ",    "relu2"};
inline constexpr std::array<std::string_view, 3> kScores{"softmax", "sigmoid", "sqrt_softplus"};

DType dtype_of(Name name, std::string_view torch_name);
std::string_view torch_name(DType dtype);

int64_t product(Sizes sizes);
std::vector<int64_t> joined(Sizes leading, SizeList trailing);
std::vector<int64_t> contiguous_strides(Sizes shape);

// None converts to false, has no dimensions and a null address, and passes the checks of its dtype, shape
// and strides.
struct Tensor {
  Name name;
  uint8_t* data = nullptr;
  std::string_view dtype;
  std::string_view device;
  int64_t element_bytes = 0;
  Sizes shape;
  Sizes strides;         // in elements
  int place = 0;         // among the arguments
  bool is_copy = false;  // Python made it on request

  explicit operator bool() const { return !dtype.empty(); }
  template <typename T>
  [[nodiscard]] T* as() const {
    return reinterpret_cast<T*>(data);
  }
  [[nodiscard]] DType code() const { return *this ? dtype_of(name, dtype) : BILLFISH_DTYPE_UNSET; }
  [[nodiscard]] int rank() const { return static_cast<int>(shape.size()); }
  [[nodiscard]] int64_t numel() const { return *this ? product(shape) : 0; }
  // A negative `dimension` counts from the end. One that the tensor lacks has the size 1.
  [[nodiscard]] int64_t size(int dimension) const;
  // In bytes. It is 0, the C ABI's "dense", for a single entry, whose stride torch leaves arbitrary.
  [[nodiscard]] int64_t stride(int dimension) const;
  // All dimensions but the last `dropped`.
  [[nodiscard]] Sizes leading(size_t dropped = 1) const {
    return shape.first(shape.size() < dropped ? 0 : shape.size() - dropped);
  }
  // The stride of the leading dimensions as one list of rows, if they form one.
  [[nodiscard]] std::optional<int64_t> row_stride() const;
  // Of the dimensions from `first` on.
  [[nodiscard]] bool is_contiguous(int first = 0) const;
  [[nodiscard]] bool has_strides(Sizes wanted) const;

  void require_device(std::string_view wanted) const;
  void require_dtype(Words allowed) const;
  void require_rank(int wanted) const;
  void require_shape(Sizes first, SizeList trailing) const;
  void require_shape(SizeList wanted) const { require_shape({}, wanted); }
  // The last dimension must be `columns`. Returns the product of the others.
  [[nodiscard]] int64_t require_rows_of(int64_t columns) const;
  // The shape must be `tokens` and then `trailing`, unless either side lists its tokens flat.
  void require_tokens(Sizes tokens, SizeList trailing) const;
  // The last dimension must be dense, and none broadcast.
  void require_dense_rows() const;
  [[noreturn]] void refuse_strides(const char* rule) const;

  // These ask Python for a copy of an input that a kernel cannot read as it lies.
  void copy_with(Sizes new_strides) const;  // any padding is zero
  void make_contiguous(uintptr_t alignment = 1) const;
  void make_unbroadcast() const;  // to the C ABI, a stride of 0 would mean dense
  // Takes the leading dimensions as one list of aligned, dense rows. Returns their stride in bytes, or 0.
  [[nodiscard]] int64_t make_rows(int64_t alignment) const;
  // It must be `count` int32 of any shape.
  [[nodiscard]] const int32_t* make_indices(int64_t count) const;
  // Asks Python to move the tensor itself, for good.
  void make_aligned_in_place() const;
};

// The arguments of a call, to be read in order. Its device is that of its first tensor.
class Arguments {
 public:
  Arguments(const int64_t* description, const int64_t* addresses);

  [[nodiscard]] bool has_more() const { return next_ != end_; }
  Tensor tensor(Name name);
  Tensor optional_tensor(Name name);
  Tensor optional_tensor_anywhere(Name name);  // on any device
  int64_t int64(Name name);
  int32_t int32(Name name, int32_t lowest = INT32_MIN);
  double real(Name name);
  const char* text(Name name);
  const char* optional_text(Name name);
  billfish_encoding encoding();
  billfish_device device(Name name);
  template <typename T>
  T* handle(Name name) {
    return reinterpret_cast<T*>(int64(name));  // NOLINT(performance-no-int-to-ptr)
  }
  // The enumerators of `Enum` must count from 0 in the order of `choices`.
  template <typename Enum>
  Enum choice(Name name, std::span<const std::string_view> choices) {
    return static_cast<Enum>(index_among(name, choices));
  }

  [[nodiscard]] billfish_device device() const;
  [[nodiscard]] void* stream() const;

  // Call these after reading every argument. Python returns the outputs in this order.
  void* output(std::string_view dtype, Sizes leading, int64_t columns);
  void* workspace(size_t bytes);

  std::string result;  // JSON, if the binding has anything to tell

 private:
  struct Argument;
  Argument next(Name name);
  int32_t index_among(Name name, std::span<const std::string_view> choices);
  uint8_t* next_address();

  const int64_t* next_;
  const int64_t* end_;
  const int64_t* header_;
  const int64_t* next_address_;
  int place_ = -1;  // the binding's name comes before the arguments
  int outputs_ = 0;
  std::string_view device_;
};

// Passes on the failure of a public C entry.
void check(billfish_status status);

// Define one at namespace scope to register a binding. Its file must be linked as an object, since nothing
// refers to it.
class Binding {
 public:
  Binding(const char* name, void (*function)(Arguments&)) noexcept;
  Binding(const Binding&) = delete;
  Binding& operator=(const Binding&) = delete;
  static void call(Arguments& arguments);

 private:
  std::string_view name_;
  void (*function_)(Arguments&);
  const Binding* next_;
};

}  // namespace billfish::binding

// The one entry of the Python package, and no part of the public ABI. Raise its number, here and in
// _native.py, when any binding's arguments change. It returns null, or JSON that is valid until this thread's
// next call: a request, an error's status, or a result.
extern "C" BILLFISH_API const char* billfish_python_1(const int64_t* description, const int64_t* addresses);
