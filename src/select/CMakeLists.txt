# The GPU's backends and runtime are left to the final link, so that a test can put the model of the GPU there.
billfish_add_room(select SOURCES known_answer.cpp machine.cpp probe.cpp select.cpp USES billfish_cpu)
