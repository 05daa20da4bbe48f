billfish_add_test(select SOURCES select_test.cpp USES billfish_select)
