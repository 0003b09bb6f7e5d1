# Writes OUTPUT, a C file that holds each file of FOLDER as text: the kernels that NVRTC compiles.
file(GLOB names RELATIVE ${FOLDER} ${FOLDER}/*.cu ${FOLDER}/*.cuh ${FOLDER}/*.ptx)
list(SORT names)
set(arrays "")
set(entries "")
foreach(name ${names})
  string(MAKE_C_IDENTIFIER ${name} identifier)
  file(READ ${FOLDER}/${name} bytes HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
  string(APPEND arrays "static const unsigned char ${identifier}[] = {${bytes}0};\n")
  string(APPEND entries "    {\"${name}\", (const char *)${identifier}},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"backend/cuda/codegen/sources.h\"\n${arrays}"
                     "const pc_source_file pc_source_files[] = {\n${entries}    {0, 0}};\n")
