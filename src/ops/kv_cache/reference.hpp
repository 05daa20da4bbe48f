// The cache's formulas in float64, with no state and no pages.
//
// A kernel works in fp32, so a value that lies almost on a tie may round either way. Each result is therefore
// a range, of the least and the greatest rounded value that such errors allow. Nearly all hold one value.
#pragma once

#include <span>
#include <vector>

namespace billfish::reference::keys {

struct Range {
  double low;
  double high;
};

using Ranges = std::vector<Range>;
using Values = std::span<const double>;

Ranges exactly(Values values);

// These three round to bf16. Empty `weights` are all 1. `rotation` is a row of 32 cosines and 32 sines.
Ranges norm(const Ranges& row, Values weights, double eps);
Ranges rotate(Ranges row, Values rotation);

// `values` and `gates` have a row for every position of a sequence, and `ape` has `ratio` rows.
Ranges pool(Values values, Values gates, Values ape, int ratio, int entry);

struct Entry {
  Ranges values;  // times their scales
  Ranges scales;
};

// A key if the row has 512 values, or else an index key or query.
Entry quantize(Ranges row);

// One of the indexer's weights, with its query's scale folded in. It stays in fp32.
Range index_weight(double weight, Range scale, int heads);

inline Entry entry_of(const Ranges& row, Values weights, Values rotation, double eps) {
  return quantize(rotate(norm(row, weights, eps), rotation));
}

}  // namespace billfish::reference::keys
