"""Writes the wrappers of the warpgroup multiply, whose operand list grows with the tile's width."""

WIDTHS = (8, 16, 24, 32, 40, 48, 56, 64, 72, 80, 96, 112, 128, 256)

WRAPPER = """
{template}DEVICE void {name}(float (&d)[{count}], {a}, u64 b, bool accumulate) {{
  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{flag}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{width}{shape} {{{d}}}, {operands}, p, 1, 1{tail};}}"
               : {outputs} : {inputs}, "l"(b), "r"(int(accumulate)), "n"({transposed}));
}}
"""


def _wrapper(width: int, name: str, shape: str, from_registers: bool) -> str:
    count, transposable = width // 2, from_registers and "f16" in shape
    b = count + (4 if from_registers else 1)
    a = ", ".join(f"%{i}" for i in range(count, b))
    return WRAPPER.format(
        template="template <bool B_TRANSPOSED = false>\n" * transposable,
        name=name,
        count=count,
        width=width,
        shape=shape,
        a="const u32 (&a)[4]" if from_registers else "u64 a",
        d=", ".join(f"%{i}" for i in range(count)),
        operands=f"{{{a}}}, %{b}" if from_registers else f"{a}, %{b}",
        flag=b + 1,
        tail=f", %{b + 2}" if transposable else ", 0, 0" * ("f16" in shape),
        outputs=", ".join(f'"+f"(d[{i}])' for i in range(count)),
        inputs=", ".join(f'"r"(a[{i}])' for i in range(4)) if from_registers else '"l"(a)',
        transposed="int(B_TRANSPOSED)" if transposable else 0,
    )


def wgmma_header() -> str:
    """d[64, width] (+)= a @ b.T. `b` is a tile descriptor, and `a` a descriptor or a fragment."""
    forms = (
        ("wgmma_fp8", "k32.f32.e4m3.e4m3", False),
        ("wgmma_e5m2", "k32.f32.e5m2.e4m3", True),
        ("wgmma_fp8", "k32.f32.e4m3.e4m3", True),
        ("wgmma_bf16", "k16.f32.bf16.bf16", False),
        ("wgmma_bf16", "k16.f32.bf16.bf16", True),
        ("wgmma_f16", "k16.f32.f16.f16", False),
        ("wgmma_f16", "k16.f32.f16.f16", True),
    )
    return "".join(_wrapper(width, *form) for width in WIDTHS for form in forms)
