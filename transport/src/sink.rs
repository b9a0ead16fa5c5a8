//! Where a transport reports to the engine.

use tautline_hw::shared::{DestBuf, SourceBuf};

use crate::{Address, Change, Loss, PeerId, Received, Route, Started};

/// Where a transport reports what has happened. A sink never calls back into the transport.
pub trait Sink {
    /// Numbers a peer that made contact and showed this endpoint's secret. `None` refuses it.
    ///
    /// The number may be that of a peer to which this transport is already connecting.
    fn admit(&mut self, address: &Address) -> Option<PeerId>;

    /// Delivers a peer's next frame.
    fn frame(&mut self, from: PeerId, kind: u8, word: u64, payload: SourceBuf<'_>);

    /// Offers a peer's next frames, and says how many were taken from `frames` and delivered, which
    /// may be none. Several in one call cost less than a call for each. An iterator of at most one
    /// frame may wait for it.
    #[inline(always)]
    fn frames<'a>(&mut self, _from: PeerId, _frames: impl Iterator<Item = Received<'a>>) -> usize {
        0
    }

    /// Whether the last frame gave the program all that it was waiting for. A transport may then end
    /// its poll early, which spares the next frame a copy and the reply a cache miss.
    #[inline(always)]
    fn stops_polling(&self) -> bool {
        false
    }

    /// Where the next bytes of stream frames from a peer belong, for a transport that can put
    /// them there itself. `None` asks for them through [`Sink::frame`].
    fn dest_buf(&mut self, _from: PeerId) -> Option<DestBuf<'_>> {
        None
    }

    /// Reports that `len` bytes were written at the start of the last [`Sink::dest_buf`].
    fn wrote(&mut self, _from: PeerId, _len: usize) {}

    /// Ends an operation that was [`Started::Pending`], with any outcome but that and `Busy`.
    fn finished(&mut self, token: u64, outcome: Started);

    /// Reports that a peer is gone, after every frame that came from it. The engine answers with
    /// [`Transport::disconnect`](crate::Transport::disconnect).
    fn lost(&mut self, peer: PeerId, loss: Loss);

    /// Reports that a peer's frames take another route from now on, with none lost.
    fn rerouted(&mut self, _peer: PeerId, _route: &Route, _change: Change) {}

    /// Reports that a limit of this process keeps new peers waiting, with the remedy.
    fn out_of_resources(&mut self, why: String);
}
