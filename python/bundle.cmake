# Copies abseil and libuv to the installed module. Debian's static ones cannot be linked into it.
set(package ${CMAKE_INSTALL_PREFIX}/towline)
file(GET_RUNTIME_DEPENDENCIES MODULES ${module} RESOLVED_DEPENDENCIES_VAR libraries
     PRE_INCLUDE_REGEXES ^libabsl ^libuv PRE_EXCLUDE_REGEXES .*)
foreach(library ${libraries})
  cmake_path(GET library FILENAME soname)
  file(REAL_PATH ${library} contents)
  file(COPY_FILE ${contents} ${package}/${soname})
endforeach()

# Every release of libuv has one soname, and a process loads only the first of a name. So ours gets
# another, of the same length, or a torch that was imported later would be given it.
cmake_path(GET module FILENAME module_name)
file(RENAME ${package}/libuv.so.1 ${package}/libtluv.so)
execute_process(
  COMMAND ${interpreter} -c [[
import pathlib, sys
for path in map(pathlib.Path, sys.argv[1:]):
    path.write_bytes(path.read_bytes().replace(b"libuv.so.1\0", b"libtluv.so\0"))
]] ${package}/libtluv.so ${package}/${module_name} COMMAND_ERROR_IS_FATAL ANY)
