//! Servers on a host and port, their clients, and threads.

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use tautline::{Error, Event, Filter};
use tautline_tests::endpoints::{loss, open, providers};
use tautline_tests::process::{Child, Line};

use crate::echo::{self, SIZES};

const TOKEN: Option<&str> = Some("sesame");

pub fn server(line: &mut Line) {
    let mut endpoint = open(&line.hear::<String>());
    let bound = endpoint.listen(line.hear::<SocketAddr>(), TOKEN).unwrap();
    line.say(bound);
    echo::serve(&mut endpoint);
}

pub fn client(line: &mut Line) {
    let mut endpoint = open(&line.hear::<String>());
    endpoint.dial(line.hear::<SocketAddr>(), TOKEN).unwrap();
    line.pause();
}

#[test]
fn a_client_dials_early_and_again_after_the_server_restarts() {
    for (host, provider) in (2..).zip(providers()) {
        // No other test uses this loopback address, so its port stays free between the servers.
        let probe = TcpListener::bind((std::net::Ipv4Addr::new(127, 0, 3, host), 0));
        let at = probe.and_then(|probe| probe.local_addr()).unwrap();
        let mut endpoint = open(&provider);
        for _ in 0..3 {
            let child = Child::spawn(server, &[&provider, &at]);
            let peer = endpoint.dial(at, TOKEN).unwrap();
            echo::bounce(&mut endpoint, peer, &SIZES);
            drop(child);
            loss(endpoint.recv(Filter::tag(1).from_peer(peer), &mut []));
        }
    }
}

#[test]
fn a_server_sees_each_client_arrive_and_go() {
    for provider in ["shm", "tcp"] {
        let mut endpoint = open(provider);
        let at = endpoint.listen("127.0.0.1:0", TOKEN).unwrap();
        for _ in 0..5 {
            let child = Child::spawn(client, &[&provider, &at]);
            let Ok(Event::Arrived(peer)) = endpoint.next_event() else {
                panic!("no arrival");
            };
            drop(child);
            assert!(matches!(endpoint.next_event(), Ok(Event::Gone(gone)) if gone.peer == peer));
        }
    }
}

#[test]
fn only_the_token_admits_and_strangers_delay_nobody() {
    let mut child = Child::spawn(server, &[&"tcp", &"127.0.0.1:0"]);
    let at: SocketAddr = child.line.hear();
    let mut strangers = Vec::from_iter((0..140).map(|_| TcpStream::connect(at).unwrap()));
    let _ = strangers[138].write_all(b"GET / HTTP/1.1\r\n\r\n");
    let _ = strangers[139].write_all(b"taut");
    let mut endpoint = open("tcp");
    for wrong in [None, Some("sesam"), Some("Sesame")] {
        let error = endpoint.dial(at, wrong).unwrap_err();
        assert!(error.to_string().contains("refused the token"), "{error}");
    }
    let peer = endpoint.dial(at, Some("\u{feff}sesame\r\n")).unwrap();
    echo::bounce(&mut endpoint, peer, &SIZES);
    echo::dismiss(&mut endpoint, peer, child);
}

#[test]
fn dialling_something_mute_ends_at_the_deadline() {
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let at = mute.local_addr().unwrap();
    let result = open("tcp").within(Duration::from_millis(50), |it| it.dial(at, None));
    assert!(matches!(result, Err(Error::Dial(_))), "{result:?}");
}

#[test]
fn threads_with_an_endpoint_each_share_a_server() {
    for provider in providers() {
        let mut child = Child::spawn(server, &[&provider, &"127.0.0.1:0"]);
        let at: SocketAddr = child.line.hear();
        std::thread::scope(|threads| {
            for mut endpoint in [(); 6].map(|()| open(&provider)) {
                threads.spawn(move || {
                    for _ in 0..4 {
                        let peer = endpoint.dial(at, TOKEN).unwrap();
                        echo::bounce(&mut endpoint, peer, &SIZES);
                        endpoint.disconnect(peer).unwrap();
                    }
                });
            }
        });
    }
}
