add_library(shortage MODULE shortage.c)
target_compile_options(shortage PRIVATE -U_FORTIFY_SOURCE)
