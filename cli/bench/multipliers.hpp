// The CPU's peak, from loops that do nothing but multiply.
#pragma once

#include <billfish/billfish.h>

namespace billfish::cli {

// On all of OpenMP's threads, with the fastest instruction that a backend has for such activations.
double cpu_operations_per_microsecond(billfish_activations activations);

}  // namespace billfish::cli
