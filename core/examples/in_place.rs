//! Hands frames of 4 MiB to another process, which reads them where they were drawn.

use std::error::Error;
use std::process::Command;

use tautline::topic::{Slow, Topic};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const FRAMES: u32 = 50;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Frame {
    number: u32,
    pixels: [[u32; 1024]; 1024],
}

fn view(topic: &Topic) -> Result<(), Box<dyn Error>> {
    // Without this, `sample.get::<u32>(0)` and `sample.read` copy out the parts that are wanted.
    // SAFETY: the publisher is this program, which has no stray writes.
    let mut subscriber = unsafe { topic.subscriber()?.trust() };
    for number in 0..FRAMES {
        let sample = subscriber.recv()?;
        let frame: &Frame = sample.view().ok_or("that is no frame")?;
        assert_eq!(
            (frame.number, frame.pixels[1023][1023]),
            (number, number + 1023)
        );
    } // Dropping the sample gives its buffer back.
    println!("read {FRAMES} frames in place");
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    if let Some(name) = std::env::args().nth(1) {
        return view(&Topic::new(&name));
    }
    // A publisher that waits for its one subscriber is a queue that loses nothing.
    let name = format!("frames {}", std::process::id());
    let topic = Topic::new(&name)
        .max_len(size_of::<Frame>())
        .depth(4)
        .slow(Slow::Wait);
    let mut publisher = topic.publisher()?;
    let mut viewer = Command::new(std::env::current_exe()?).arg(name).spawn()?;
    publisher.wait_for_subscribers(1)?;

    for number in 0..FRAMES {
        let mut frame = publisher.loan_as::<Frame>()?;
        frame.number = number;
        (0..)
            .zip(&mut frame.pixels)
            .for_each(|(y, row)| row.fill(number + y));
        frame.commit();
    }
    assert!(viewer.wait()?.success());
    Ok(())
}
