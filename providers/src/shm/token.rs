//! What a ready descriptor stands for.

use tautline_transport::PeerId;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Token {
    Listener,
    Parting,
    Socket(PeerId),
}

impl From<Token> for u64 {
    fn from(token: Token) -> u64 {
        match token {
            Token::Listener => 0,
            Token::Parting => 1,
            Token::Socket(peer) => 2 | u64::from(peer.0) << 2,
        }
    }
}

impl From<u64> for Token {
    fn from(bits: u64) -> Token {
        match bits {
            0 => Token::Listener,
            1 => Token::Parting,
            _ => Token::Socket(PeerId((bits >> 2) as u32)),
        }
    }
}
