billfish_add_room(layer SOURCES weight_faults.cpp USES fmt::fmt-header-only OpenMP::OpenMP_CXX)
