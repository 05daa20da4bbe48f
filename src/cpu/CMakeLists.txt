billfish_add_room(cpu SOURCES backends.cpp device.cpp layers.cpp panels.cpp portable.cpp router.cpp
  USES billfish_layer)
