billfish_add_room(cpu SOURCES backends.cpp device.cpp layers.cpp panels.cpp portable.cpp rounding.cpp router.cpp
  USES billfish_layer)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(billfish_cpu PRIVATE avx2.cpp)
  target_compile_definitions(billfish_cpu PRIVATE BILLFISH_X86)
endif()
