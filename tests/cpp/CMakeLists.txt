include(FetchContent)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  FIND_PACKAGE_ARGS NAMES GTest)
set(INSTALL_GTEST OFF)
FetchContent_MakeAvailable(googletest)

# Linked with the objects, so that it can force each config, and travels as one file.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(hotlayers_tests ${sources})
target_link_libraries(hotlayers_tests PRIVATE ${HOTLAYERS_OBJECTS} GTest::gtest_main)
add_test(NAME hotlayers_tests COMMAND hotlayers_tests)
