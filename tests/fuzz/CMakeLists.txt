# Each fuzz_*.c is a libFuzzer target. They need clang and
#   -DPRECAST_SANITIZE=address,undefined,fuzzer-no-link
# In any other build they are only compiled, so that they keep up with the library.
file(GLOB targets CONFIGURE_DEPENDS fuzz_*.c)
foreach(source ${targets})
  get_filename_component(name ${source} NAME_WE)
  if(PRECAST_SANITIZE MATCHES "fuzzer-no-link")
    add_executable(${name} ${source})
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${name} OBJECT ${source})
  endif()
  target_include_directories(${name} PRIVATE $<TARGET_PROPERTY:objects,INTERFACE_INCLUDE_DIRECTORIES>)
  target_link_libraries(${name} PRIVATE precast_static)
  list(APPEND fuzzers ${name})
endforeach()
add_custom_target(fuzzers DEPENDS ${fuzzers})
