//! Calls over a buffered stream, as tokio programs usually make them: a task that reads, a task that
//! writes and flushes when it has nothing more, and a task for each call that is served.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use tautline::rpc::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};
use tokio::sync::{mpsc, oneshot};

const BUFFER: usize = 64 << 10;

pub type Halves = (
    Box<dyn AsyncRead + Unpin + Send>,
    Box<dyn AsyncWrite + Unpin + Send>,
);
type Frame = (u64, Bytes);

async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
    let id = from.read_u64_le().await?;
    let mut body = vec![0; from.read_u32_le().await? as usize];
    from.read_exact(&mut body).await?;
    Ok((id, body.into()))
}

fn spawn_writer(to: impl AsyncWrite + Unpin + Send + 'static) -> mpsc::UnboundedSender<Frame> {
    let (sender, mut frames) = mpsc::unbounded_channel::<Frame>();
    tokio::spawn(async move {
        let mut to = BufWriter::with_capacity(BUFFER, to);
        while let Some((id, body)) = frames.recv().await {
            to.write_u64_le(id).await?;
            to.write_u32_le(body.len() as u32).await?;
            to.write_all(&body).await?;
            if frames.is_empty() {
                to.flush().await?;
            }
        }
        io::Result::Ok(())
    });
    sender
}

pub async fn serve((from, to): Halves) {
    let (mut from, replies) = (BufReader::with_capacity(BUFFER, from), spawn_writer(to));
    while let Ok(frame) = read(&mut from).await {
        let replies = replies.clone();
        tokio::spawn(async move { replies.send(frame) });
    }
}

pub struct Client {
    requests: mpsc::UnboundedSender<Frame>,
    pending: Arc<Mutex<HashMap<u64, oneshot::Sender<Bytes>>>>,
    ids: AtomicU64,
}

impl Client {
    pub fn new((from, to): Halves) -> Self {
        let client = Self {
            requests: spawn_writer(to),
            pending: Arc::default(),
            ids: AtomicU64::new(0),
        };
        let (mut from, pending) = (
            BufReader::with_capacity(BUFFER, from),
            Arc::clone(&client.pending),
        );
        tokio::spawn(async move {
            while let Ok((id, body)) = read(&mut from).await {
                let caller = pending.lock().unwrap().remove(&id);
                caller.map(|caller| caller.send(body));
            }
        });
        client
    }

    pub async fn call(&self, body: Bytes) -> Bytes {
        let (id, (sender, reply)) = (self.ids.fetch_add(1, Relaxed), oneshot::channel());
        self.pending.lock().unwrap().insert(id, sender);
        self.requests.send((id, body)).unwrap();
        reply.await.unwrap()
    }
}
