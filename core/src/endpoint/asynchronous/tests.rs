use std::task::{Context, Waker};
use std::time::Duration;

use tokio::time::timeout;

use super::*;
use crate::Config;

const HANG: Duration = Duration::from_secs(60);

fn pair() -> (AsyncEndpoint, Peer, AsyncEndpoint) {
    // The timeout spares a drop the wait for messages that a test has left unreceived.
    let config = Config::new().providers("shm").timeout(Duration::ZERO);
    let open = || config.open().unwrap();
    let (mut here, there) = (open(), open());
    let peer = here.peer(&there.address()).unwrap();
    (
        AsyncEndpoint::new(here).unwrap(),
        peer,
        AsyncEndpoint::new(there).unwrap(),
    )
}

#[tokio::test]
async fn receives_dropped_at_every_step_lose_and_reorder_nothing() {
    let (here, peer, there) = pair();
    let message = |number: usize| vec![number as u8; [9, 20_000, 3 << 20][number % 3]];
    let sender = tokio::spawn(async move {
        for number in 0..30 {
            here.send(peer, 1, &message(number)).await.unwrap();
        }
        here
    });
    let (mut next, mut drops, mut bytes) = (0, 0, Vec::new());
    let receive_all = async {
        while next < 30 {
            tokio::select! {
                biased;
                got = there.recv(1, &mut bytes, usize::MAX) => {
                    assert_eq!(got.unwrap().len, bytes.len());
                    assert!(bytes == message(next), "message {next}");
                    next += 1;
                }
                () = tokio::task::yield_now() => drops += 1,
            }
        }
    };
    timeout(HANG, receive_all).await.unwrap();
    assert!(drops >= 10, "only {drops} receives were dropped");
    timeout(HANG, sender).await.unwrap().unwrap();
}

/// Two receives that have each taken a long message, which is still on its way.
async fn half_done<'a>(
    (here, peer, there): &'a (AsyncEndpoint, Peer, AsyncEndpoint),
    buffers: &'a mut [Vec<u8>; 2],
) -> [impl Future + use<'a>; 2] {
    for tag in [1, 2] {
        let _ = here.with(|here| here.post_send(*peer, tag, vec![tag as u8; 3 << 20]));
    }
    while there.with(|there| there.try_probe(2)).unwrap().is_none() {
        tokio::task::yield_now().await;
    }
    let [older, newer] = buffers;
    [(1, older), (2, newer)].map(|(tag, into)| {
        let mut receive = Box::pin(there.recv(tag, into, usize::MAX));
        let mut context = Context::from_waker(Waker::noop());
        assert!(receive.as_mut().poll(&mut context).is_pending());
        receive
    })
}

#[tokio::test]
async fn receives_dropped_newest_first_keep_the_order_of_their_messages() {
    let (pair, mut buffers) = (pair(), Default::default());
    let [older, newer] = timeout(HANG, half_done(&pair, &mut buffers)).await.unwrap();
    drop((newer, older));
    for tag in [1, 2] {
        let receive = pair.2.recv(Filter::ANY_TAG, &mut buffers[0], usize::MAX);
        assert_eq!(timeout(HANG, receive).await.unwrap().unwrap().tag, tag);
    }
}

#[tokio::test]
async fn a_message_from_a_dropped_receive_does_not_overtake_an_older_one() {
    let (pair, mut buffers) = (pair(), Default::default());
    pair.0.send(pair.1, 0, b"oldest").await.unwrap();
    drop(timeout(HANG, half_done(&pair, &mut buffers)).await.unwrap());
    let receive = pair.2.recv(Filter::ANY_TAG, &mut buffers[0], usize::MAX);
    assert_eq!(timeout(HANG, receive).await.unwrap().unwrap().tag, 0);
}

#[tokio::test]
async fn a_message_from_a_dropped_receive_keeps_to_the_next_one_s_limit() {
    let (pair, mut buffers) = (pair(), Default::default());
    drop(timeout(HANG, half_done(&pair, &mut buffers)).await.unwrap());
    for tag in [1, 2] {
        let result = timeout(HANG, pair.2.recv(tag, &mut buffers[0], 5)).await;
        let cut = result.unwrap().unwrap_err();
        assert!(matches!(cut, Error::Truncated { capacity: 5, .. }), "{cut}");
        assert_eq!(buffers[0], [tag as u8; 5]);
    }
}

#[tokio::test]
async fn a_dropped_send_is_recalled_and_later_ones_arrive() {
    let (here, peer, there) = pair();
    let long = vec![1; 1 << 20];
    assert!(
        timeout(Duration::from_millis(20), here.send(peer, 1, &long))
            .await
            .is_err()
    );
    timeout(HANG, here.flush(peer)).await.unwrap().unwrap();
    here.send(peer, 1, b"short").await.unwrap();
    let mut bytes = Vec::new();
    timeout(HANG, there.recv(1, &mut bytes, 99))
        .await
        .unwrap()
        .unwrap();
    assert_eq!(bytes, b"short");
}

#[tokio::test]
async fn a_waiting_receive_learns_that_its_peer_has_gone() {
    let (here, peer, there) = pair();
    let waiting = tokio::spawn(async move {
        here.recv(Filter::tag(1).from_peer(peer), &mut Vec::new(), 0)
            .await
    });
    assert!(matches!(
        timeout(HANG, there.next_event()).await,
        Ok(Event::Arrived(_))
    ));
    drop(there);
    let result = timeout(HANG, waiting).await.unwrap().unwrap();
    assert!(matches!(result, Err(Error::PeerGone(_))), "{result:?}");
}
