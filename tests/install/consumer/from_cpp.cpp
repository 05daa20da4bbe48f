// Makes a layer on whatever device there is, then one that is refused.
#include <billfish/billfish.hpp>
#include <billfish/quantize.hpp>  // so that it is compiled as C++17
#include <cstdio>

int main() {
  billfish_linear_shape shape{};
  shape.features = 3;
  shape.k = 32;
  const billfish::Layer layer = billfish::Layer::linear(shape);
  if (layer.report().size() != billfish::plan_linear(shape).size()) return 1;
  std::printf("%s: %d outputs; ", billfish::version(), static_cast<int>(layer.info().outputs));
  try {
    shape.k = 33;
    (void)billfish::Layer::linear(shape);
  } catch (const billfish::Error& error) {
    std::puts(error.what());
  }
}
