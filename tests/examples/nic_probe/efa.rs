//! Runs a script on our rings, as `tests/lab/nic/vendor.c` does through libefa.

use tautline::providers::efa_direct::spec::{Operation, Queue, Request, Status};
use tautline::providers::efa_direct::{Efa, Rings};
use tautline::providers::rdma::Channel;
use tautline_hw::shared::DestBuf;

use crate::{Arena, device, step};

const DEPTH: usize = 64;
const QKEY: u32 = 0x1234_5678;

pub fn run() {
    let efa = Efa::open(&device("efa_0")).unwrap();
    let channel = Channel::new(efa.nic()).unwrap();
    let arena = Arena::new(efa.nic(), 0);
    let mut rings = Rings::new(&efa, DEPTH, DEPTH, QKEY, Some(&channel)).unwrap();
    let (_handle, handle) = efa.address_handle(efa.nic().port.gid).unwrap();
    for (line, text) in std::io::stdin().lines().enumerate() {
        let text = text.unwrap();
        let (verb, numbers) = text.split_once(' ').unwrap();
        let numbers: Vec<usize> = numbers
            .split(' ')
            .map(|word| word.parse().unwrap())
            .collect();
        let [len, offset, remote, spoiled] = numbers[..] else {
            panic!("bad line {text}")
        };
        let (id, local, spoiled) = (line as u16, arena.piece(offset, len), spoiled as u32);
        let to = |qkey| Request::to(handle, rings.number(), qkey).with_id(id);
        let copying = |operation| {
            to(QKEY).copying(
                operation,
                local,
                Arena::START + remote as u64,
                arena.region.remote_key ^ spoiled,
            )
        };
        let request = match verb {
            "inline" => {
                let mut request = to(QKEY ^ spoiled).sending_inline(len);
                DestBuf::from(&mut request.inline_mut()[..]).copy_from(arena.bytes(offset, len));
                Some(request)
            }
            "send" => Some(to(QKEY ^ spoiled).sending(local)),
            "read" => Some(copying(Operation::READ)),
            "write" => Some(copying(Operation::WRITE)),
            _ => None,
        };
        match (request, verb) {
            // SAFETY: the arena outlives the rings, and the script keeps within their depth.
            (Some(request), _) => unsafe { rings.post(request) },
            (_, "receive") => {
                // SAFETY: as above.
                unsafe { rings.offer(id, local) };
                rings.give_back();
            }
            (_, "arm") => {
                while let Some(queue) = channel.take_event() {
                    println!("event");
                    rings.note_event(queue);
                }
                rings.arm();
            }
            // For seeing that the model misses a doorbell.
            (_, "settle") => step(true),
            _ => finish_batch(&mut rings),
        }
        step(false);
    }
    arena.print_digest();
}

fn finish_batch(rings: &mut Rings) {
    rings.ring();
    step(true);
    while let Some(completion) = rings.take() {
        let (id, status) = (completion.id(), completion.status());
        let is_packet = completion.queue() == Queue::RECEIVE && status == Status::OK;
        println!(
            "line {id} status {} length {}",
            status.0,
            if is_packet { completion.length() } else { 0 }
        );
    }
    rings.give_back();
}
