file(GLOB cli_sources CONFIGURE_DEPENDS *.c)
add_executable(precast_cli ${cli_sources})
set_target_properties(precast_cli PROPERTIES OUTPUT_NAME precast RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(precast_cli PRIVATE precast ${JANSSON} Threads::Threads m)
