billfish_add_room(select SOURCES select.cpp USES billfish_cpu billfish_cuda billfish_runtime)
