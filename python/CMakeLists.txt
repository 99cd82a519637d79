# The module towline._native. pyproject.toml builds it.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# nanobind's own sources are not ours to warn about.
get_directory_property(warnings COMPILE_OPTIONS)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")
file(GLOB sources CONFIGURE_DEPENDS native/*.cc)
nanobind_add_module(_native STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
target_compile_options(_native PRIVATE ${warnings})
target_link_libraries(_native PRIVATE towline::job_static)

# Abseil and libuv lie beside the module. An RPATH finds them, and unlike a RUNPATH it leaves the
# interpreter's own in force. So libstdc++ and OpenSSL are those of a conda environment, whose other
# packages would break if the system's older ones were loaded first.
target_link_options(_native PRIVATE LINKER:--disable-new-dtags,--exclude-libs,ALL,--as-needed)
set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS _native DESTINATION towline COMPONENT python)
install(CODE "set(module $<TARGET_FILE:_native>)\nset(interpreter ${Python_EXECUTABLE})" COMPONENT python)
install(SCRIPT bundle.cmake COMPONENT python)
