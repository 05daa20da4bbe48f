// What billfish.h's opaque checkpoint is.
#pragma once

#include "checkpoint/checkpoint.hpp"

struct billfish_checkpoint {
  billfish::checkpoint::Checkpoint files;
};
