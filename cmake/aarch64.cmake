# A toolchain file, to build for AArch64 on x86-64 Debian. `make aarch64` installs what it names.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)

cmake_path(SET deps NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../build/deps)
set(CMAKE_PREFIX_PATH ${deps}/aarch64/usr ${deps}/aarch64-tests/usr)
# The programs write their own manual pages.
set(CMAKE_CROSSCOMPILING_EMULATOR ${deps}/qemu/usr/bin/qemu-aarch64-static -L /usr/aarch64-linux-gnu)
