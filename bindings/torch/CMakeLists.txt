# Only the stable ABI is used, so a build against one torch loads in every torch from 2.10.
find_path(TORCH_DIR include/torch/csrc/stable/library.h REQUIRED
  HINTS ${site_packages} PATH_SUFFIXES torch)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(hotlayers_torch MODULE ${sources})
target_include_directories(hotlayers_torch SYSTEM PRIVATE ${TORCH_DIR}/include)
target_compile_definitions(hotlayers_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_precompile_headers(hotlayers_torch PRIVATE <torch/csrc/stable/library.h> views.h)
target_link_directories(hotlayers_torch PRIVATE ${TORCH_DIR}/lib)
target_link_libraries(hotlayers_torch PRIVATE hotlayers torch_cpu ${CMAKE_DL_LIBS})
set_target_properties(hotlayers_torch PROPERTIES INSTALL_RPATH "$ORIGIN")

# Only the wheel asks for this component. It cannot hold links.
install(TARGETS hotlayers hotlayers_torch
  LIBRARY DESTINATION hotlayers/lib COMPONENT python EXCLUDE_FROM_ALL NAMELINK_SKIP)
