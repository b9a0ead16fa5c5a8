//! Running endpoints as JSON.

use serde_json::{Value, json};
use tautline::status::{Flow, Name, PeerStatus, Running, Waiting};

pub fn of(endpoints: &[Running]) -> Value {
    json!({ "endpoints": Value::from_iter(endpoints.iter().map(endpoint)) })
}

fn endpoint(one: &Running) -> Value {
    let own = &one.status.endpoint;
    json!({
        "pid": one.pid,
        "program": one.program.to_string(),
        "stopped": one.is_stopped,
        "id": format!("{:016x}", own.id),
        "host": name(own.process.host),
        "rank": own.process.rank(),
        "age_s": own.age().as_secs_f64(),
        "retransmits": own.retransmits,
        "rejected": own.rejected,
        "receives_from_any": own.receives_from_any,
        "oldest": own.oldest().map(waiting),
        "peers": Value::from_iter(one.status.peers.iter().map(peer)),
    })
}

fn peer(peer: &PeerStatus) -> Value {
    json!({
        "id": format!("{:016x}", peer.id),
        "host": name(peer.process.host),
        "rank": peer.process.rank(),
        "pid": peer.process.pid(),
        "provider": name(peer.provider),
        "device": name(peer.device),
        "sent": flow(peer.sent),
        "received": flow(peer.received),
        "queues": {
            "sends": peer.sends,
            "receives": peer.receives,
            "one_sided": peer.one_sided,
            "unexpected": peer.unexpected,
        },
        "credit": peer.credit,
        "retries": peer.retries,
        "fallbacks": peer.fallbacks,
        "oldest": peer.oldest().map(waiting),
    })
}

fn name(name: Name) -> Option<String> {
    (!name.is_empty()).then(|| name.to_string())
}

fn flow(flow: Flow) -> Value {
    json!({
        "messages": flow.messages,
        "bytes": flow.bytes,
        "messages_per_s": flow.messages_per_s,
        "bytes_per_s": flow.bytes_per_s,
    })
}

fn waiting(waiting: Waiting) -> Value {
    json!({
        "operation": format!("{:?}", waiting.operation).to_lowercase(),
        "waits_for": format!("{:?}", waiting.waits_for).to_lowercase(),
        "tag": waiting.tag,
        "len": waiting.len,
        "seconds": waiting.time().as_secs_f64(),
    })
}
