tautline_hw::provider!(
    text = r#"format = 1
name = "acme"
summary = "Three mistakes"
status = "beta"
priority = 1
wire_id = 200
tested_on = "nothing"
caps = []
link = { reliable = true, ordered = true }

[entries.header]
size = 8
endian = "little"
fields = [
  { name = "kind", offset = 0, size = 2, edian = "big" },
  { name = "flags", offset = 1, size = 1 },
  { name = "length", offset = 6, size = 4 },
]
"#
);
tautline_hw::provider!(builtin = "mlx5_direct");
tautline_hw::provider!(path = "missing.toml");
tautline_hw::provider!("shm");

fn main() {}
