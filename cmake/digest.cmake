# Gives the library a digest of its sources, so that the cache can tell two builds of one version apart.
# The file is included by the project, and run as a script whenever a source changes.
set(root ${CMAKE_CURRENT_LIST_DIR}/..)
set(patterns ${root}/src/*.c ${root}/src/*.h ${root}/src/*.cu ${root}/src/*.cuh)

if(CMAKE_SCRIPT_MODE_FILE)
  file(GLOB_RECURSE files ${patterns})
  foreach(file ${files})
    file(MD5 ${file} digest)
    string(APPEND digests ${digest})
  endforeach()
  string(MD5 digest "${digests}")
  string(SUBSTRING ${digest} 0 12 digest)
  file(WRITE ${OUTPUT} "const char pc_source_digest[] = \"${digest}\";\n")
else()
  file(GLOB_RECURSE digested CONFIGURE_DEPENDS ${patterns})
  add_custom_command(
    OUTPUT source_digest.c
    COMMAND ${CMAKE_COMMAND} -DOUTPUT=source_digest.c -P ${CMAKE_CURRENT_LIST_FILE}
    DEPENDS ${digested} ${CMAKE_CURRENT_LIST_FILE})
  target_sources(objects PRIVATE source_digest.c)
endif()
