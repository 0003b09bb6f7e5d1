# Whichever of them this machine can build.
add_custom_target(integrations)

# ONNX Runtime's plugin execution provider needs only its C headers, of version 1.24 or later.
find_path(ONNXRUNTIME_INCLUDE onnxruntime_ep_c_api.h
          HINTS ${ONNXRUNTIME_ROOT} $ENV{ONNXRUNTIME_ROOT} ${PROJECT_SOURCE_DIR}/.venv/onnxruntime $ENV{CONDA_PREFIX}
          PATH_SUFFIXES include include/onnxruntime include/onnxruntime/core/session onnxruntime)
if(ONNXRUNTIME_INCLUDE)
  file(STRINGS ${ONNXRUNTIME_INCLUDE}/onnxruntime_c_api.h version REGEX "^#define ORT_API_VERSION")
  string(REGEX MATCH "[0-9]+" version "${version}")
endif()
if(NOT ONNXRUNTIME_INCLUDE OR version LESS 24)
  message(NOTICE "No ONNX Runtime provider: set ONNXRUNTIME_ROOT to a folder with the headers of 1.24 or later")
  return()
endif()

file(GLOB provider_sources CONFIGURE_DEPENDS onnxruntime/*.c)
add_library(precast_provider MODULE ${provider_sources})
target_include_directories(precast_provider SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
target_link_libraries(precast_provider PRIVATE precast Threads::Threads)
# ONNX Runtime unloads a provider when it likes, but Precast's worker threads and devices last.
target_link_options(precast_provider PRIVATE -Wl,-z,nodelete)
set_target_properties(precast_provider PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(integrations precast_provider)
