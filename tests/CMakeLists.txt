# Before clang 17, the sanitizers can misread where a loaded library's thread-local block lies, and crash in the leak
# check. Leaks are found just as well when they do not track those blocks.
set(sanitizer_options ASAN_OPTIONS=intercept_tls_get_addr=0 TSAN_OPTIONS=intercept_tls_get_addr=0)

# Each c/test_*.c is a cmocka program that may use the library's inner headers.
find_library(CMOCKA cmocka REQUIRED)
file(GLOB programs CONFIGURE_DEPENDS c/test_*.c)
foreach(program ${programs})
  get_filename_component(name ${program} NAME_WE)
  add_executable(${name} ${program})
  target_include_directories(${name} PRIVATE $<TARGET_PROPERTY:objects,INTERFACE_INCLUDE_DIRECTORIES>)
  target_link_libraries(${name} PRIVATE precast_static ${CMOCKA})
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${sanitizer_options}")
endforeach()

foreach(folder emulator fuzz plugins)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()
