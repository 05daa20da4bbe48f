#pragma once

namespace billfish::cli {

// Parses the command line, runs the command and prints any error. Returns the exit code.
int run_program(int argc, const char* const* argv);

}  // namespace billfish::cli
