"""The C ABI: exported functions, the layout of structs, and constants, as a C compiler sees them."""

import re
import subprocess
import tempfile
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[3] / "include"


def output(*command, text=""):
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def without_names(parameters):
    return ", ".join(re.sub(r"(?<=[\w*]) \w+$", "", each.strip()) for each in parameters.split(","))


def field_of(declaration):
    """Its name and its type."""
    if callback := re.fullmatch(r"(.*) \(\*(\w+)\)\((.*)\)", declaration):
        return callback[2], f"{callback[1]} (*)({without_names(callback[3])})"
    kind, name = re.fullmatch(r"([\w *]+) (\w+)", declaration).groups()
    return name, kind.replace("struct ", "")


def statements(code, macros):
    """C that prints a fact for each constant, struct and field."""
    for name, base, body in re.findall(r"typedef (?=\w+ (\w+))(\w+) \w+; enum \{(.*?)\}", code):
        yield f'puts("{name}: {base}");'
        for constant in re.findall(r"BILLFISH_\w+", body):
            yield f'printf("{constant}: {name} %d\\n", {constant});'
    for constant in sorted(re.findall(r"#define (BILLFISH_\w+) [-(\d]", macros)):
        yield f'printf("{constant}: %lld\\n", (long long){constant});'
    for struct, body in re.findall(r"typedef struct (billfish_\w+) \{(.*?)\}", code):
        yield f'printf("{struct}: %zu bytes\\n", sizeof({struct}));'
        for name, kind in (field_of(each.strip()) for each in body.split(";")[:-1]):
            place = f"offsetof({struct}, {name}), sizeof((({struct}*)0)->{name})"
            yield f'printf("{struct}.{name}: at %zu, %zu bytes, {kind}\\n", {place});'


def declared(include):
    headers = "".join(f'#include "{path}"\n' for path in sorted(include.glob("billfish/*.h")))
    compiler = ["cc", f"-I{include}", "-xc", "-"]
    code = " ".join(output(*compiler, "-E", "-P", text=headers).split())
    body = "\n".join(statements(code, output(*compiler, "-E", "-dM", text=headers)))
    with tempfile.TemporaryDirectory() as folder:
        source = f"{headers}#include <stdio.h>\nint main(void) {{ {body} }}"
        output(*compiler, "-o", f"{folder}/facts", text=source)
        found = dict(line.split(": ") for line in output(f"{folder}/facts").splitlines())
    for result, name, parameters in re.findall(r'"default"\)\)\) ([\w *]+) (billfish_\w+)\((.*?)\);', code):
        found[f"{name}()"] = f"{result} ({without_names(parameters)})"
    return found


def facts(build):
    library = build / "lib/libbillfish.so"
    exported = {f"{name}()" for name in output("nm", "--dynamic", "--defined-only", library).split()}
    found = {name: value for name, value in declared(INCLUDE).items() if "(" not in name or name in exported}
    return {"soname": re.search(r"SONAME.*\[(.*)\]", output("readelf", "--dynamic", library))[1]} | found


def first_number(value):
    return int(re.search(r"\d+", value)[0])


def may_change(name, old, new, recorded):
    if name.endswith(".reserved"):
        return new is None
    return new is not None and f"{name}.struct_size" in recorded and first_number(new) > first_number(old)


def may_add(name, new, recorded):
    """An old caller may leave anything in padding, so a field goes past the old size or where 0 was due."""
    struct = name.partition(".")[0]
    if struct not in recorded:
        return True
    reserved = recorded.get(f"{struct}.reserved", "")
    return (
        first_number(new) >= first_number(recorded[struct]) or new.split(",")[:2] == reserved.split(",")[:2]
    )
