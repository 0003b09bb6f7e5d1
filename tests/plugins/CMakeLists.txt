# Custom operators that crash and hang, for the tests of capture and reduce.
add_library(faulty_operators MODULE faulty_operators.c)
target_include_directories(faulty_operators PRIVATE ${PROJECT_SOURCE_DIR}/include)

# The command, with a faulty rewrite planted in one pass, and a faulty tactic.
file(GLOB cli_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/cli/*.c)
add_executable(faulty_precast faulty_pass.c ${cli_sources})
target_include_directories(faulty_precast PRIVATE $<TARGET_PROPERTY:objects,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(faulty_precast PRIVATE precast_static)
target_link_options(faulty_precast PRIVATE -Wl,--wrap=pc_fuse_epilogues,--wrap=pc_build)
