billfish_add_room(layer SOURCES weight_faults.cpp USES billfish_fmt OpenMP::OpenMP_CXX)
