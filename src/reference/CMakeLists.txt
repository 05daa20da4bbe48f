billfish_add_room(reference SOURCES definitions.cpp oracle.cpp random_weights.cpp USES billfish_layer)
