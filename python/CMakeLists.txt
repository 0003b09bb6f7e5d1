# Assembles the `precast` package in the build folder: put build/python on PYTHONPATH.
if(NOT PRECAST_PYTHON)
  return()
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_path(DLPACK_INCLUDE dlpack/dlpack.h REQUIRED)
set(package ${CMAKE_CURRENT_BINARY_DIR}/precast)

file(GLOB native CONFIGURE_DEPENDS native/*.c)
add_library(native MODULE ${native})
target_compile_definitions(native PRIVATE Py_LIMITED_API=0x030A0000)
target_include_directories(native SYSTEM PRIVATE ${Python_INCLUDE_DIRS} ${DLPACK_INCLUDE})
target_link_libraries(native PRIVATE precast)
set_target_properties(native PROPERTIES PREFIX _ SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${package})

file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/precast precast/*.py precast/*.pyi
     precast/py.typed)
foreach(module ${modules})
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/precast/${module})
  add_custom_command(OUTPUT ${package}/${module} COMMAND ${CMAKE_COMMAND} -E copy ${source} ${package}/${module}
                     DEPENDS ${source})
  list(APPEND copies ${package}/${module})
endforeach()
add_custom_target(package_python ALL DEPENDS ${copies} native)

# The command hands `generate` and `serve` to the python3 beside it, which here has to find this package.
string(REPLACE "'" "'\\''" interpreter "${Python_EXECUTABLE}")
file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/python3
     CONTENT "#!/bin/sh\nPYTHONPATH=\"$(dirname \"$0\")/python\${PYTHONPATH:+:$PYTHONPATH}\" exec '${interpreter}' \"$@\"\n"
     FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
