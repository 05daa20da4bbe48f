billfish_add_room(checkpoint
  SOURCES checkpoint.cpp config.cpp json.cpp mapped_file.cpp matrices.cpp model_files.cpp output_file.cpp
          router_tensors.cpp safetensors.cpp safetensors_writer.cpp tensor.cpp tensor_store.cpp
  USES billfish_layer)
target_link_libraries(billfish_checkpoint PRIVATE nlohmann_json::nlohmann_json)
