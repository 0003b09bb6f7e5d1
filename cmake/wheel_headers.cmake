# In the build of a wheel, NVIDIA's headers come from the packages that pyproject.toml requires.
if(SKBUILD AND NOT PRECAST_CUDA_INCLUDE)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(*nvidia.__path__, sep=';', end='')"
    OUTPUT_VARIABLE packages
    ERROR_QUIET)
  foreach(package ${packages})
    file(GLOB folders ${package}/*/include)
    list(APPEND PRECAST_CUDA_INCLUDE ${folders})
  endforeach()
endif()
