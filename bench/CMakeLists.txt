if(PRECAST_TESTS)
  add_library(timer MODULE timer.c)
  target_link_libraries(timer PRIVATE precast)
endif()
