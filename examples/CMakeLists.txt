# A project of its own, which finds an installed Precast.
cmake_minimum_required(VERSION 3.22)
project(precast_example LANGUAGES C)

find_package(precast 0.1 REQUIRED)
add_executable(run run.c)
target_link_libraries(run PRIVATE precast::precast)
