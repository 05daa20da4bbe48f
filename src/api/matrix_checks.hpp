// Checks of a caller's description of a matrix. Nothing here reads the matrix.
#pragma once

#include <deque>

#include "api/region.hpp"
#include "layer/shape.hpp"

namespace billfish::api {

// Returns the matrix with its names and strides filled in. `role`, such as "gate of expert 3", names one that
// has no name. Names made here are kept in `names`.
Matrix checked_matrix(const Projection& projection, Matrix matrix, const std::string& role,
                      std::deque<std::string>& names);

// Otherwise preparing or exporting would overwrite what it reads.
void require_outside(const Region& storage, const Encoding& encoding, const Matrix& matrix);

}  // namespace billfish::api
