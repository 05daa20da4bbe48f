#include "program.hpp"

int main(int argc, char** argv) { return billfish::cli::run_program(argc, argv); }
