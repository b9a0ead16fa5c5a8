use tautline_hw::Registers;

mod acme {
    tautline_hw::provider!(
        text = r#"
format = 1
name = "acme"
summary = "A register of each kind"
status = "beta"
priority = 1
wire_id = 200
tested_on = "nothing"
caps = []
link = { reliable = true, ordered = true }

[blocks.page]
endian = "little"
registers = [
  { name = "status", offset = 0, size = 4, access = "read_only" },
  { name = "doorbell", offset = 4, size = 4, access = "write_only" },
  { name = "drops", offset = 8, size = 4, access = "clear_on_read" },
  { name = "events", offset = 12, size = 4, access = "write_one_to_clear" },
]
"#
    );
}
use acme::*;

unsafe fn misuse(page: Registers<Page>) {
    unsafe { page.write(PageStatus::new()) };
    page.read::<PageDoorbell>();
    page.read::<PageDrops>();
    unsafe { page.modify::<PageEvents>(|events| events) };
}

fn main() {}
