# Stand-ins for the CUDA driver, NVRTC and cuBLASLt: with this folder on LD_LIBRARY_PATH, the GPU tests run on the CPU.
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  return()
endif()

add_library(emulated_driver SHARED driver.c fibers.c memory.c modules.c streams.c)
set_target_properties(emulated_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_compile_definitions(emulated_driver PRIVATE EMULATOR_SOURCE="${CMAKE_CURRENT_SOURCE_DIR}"
                                                   EMULATOR_BINARY="${CMAKE_CURRENT_BINARY_DIR}")
target_include_directories(emulated_driver PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(emulated_driver PRIVATE ${XXHASH} Threads::Threads ${CMAKE_DL_LIBS} -Wl,--no-as-needed m)

add_library(emulated_compiler SHARED nvrtc.c)
set_target_properties(emulated_compiler PROPERTIES OUTPUT_NAME nvrtc SOVERSION 13)

set(libraries emulated_driver emulated_compiler)
find_file(CUBLASLT_HEADER cublasLt.h PATHS ${CUDA_INCLUDE} ${PRECAST_CUDA_INCLUDE} NO_DEFAULT_PATH)
if(CUBLASLT_HEADER)
  add_library(emulated_products SHARED cublaslt.c)
  set_target_properties(emulated_products PROPERTIES OUTPUT_NAME cublasLt SOVERSION 13)
  target_link_libraries(emulated_products PRIVATE emulated_driver m)
  target_compile_options(emulated_products PRIVATE -mf16c)
  list(APPEND libraries emulated_products)
endif()

foreach(library ${libraries})
  target_include_directories(${library} SYSTEM PRIVATE ${CUDA_INCLUDE} ${PRECAST_CUDA_INCLUDE})
  # Sanitizers cannot follow the fibers' stacks.
  target_compile_options(${library} PRIVATE -O2 -fno-sanitize=all)
endforeach()
add_custom_target(emulator DEPENDS ${libraries})
