# ONNX Runtime's plugin execution provider. It needs neither ONNX Runtime's headers nor its library.
file(GLOB provider_sources CONFIGURE_DEPENDS onnxruntime/*.c)
add_library(precast_provider MODULE ${provider_sources})
target_link_libraries(precast_provider PRIVATE precast Threads::Threads)
# ONNX Runtime unloads a provider when it likes, but Precast's worker threads and devices last.
target_link_options(precast_provider PRIVATE -Wl,-z,nodelete)
set_target_properties(precast_provider PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
