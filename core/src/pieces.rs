//! Puts and gets of many pieces.

#![forbid(unsafe_code)]

/// One run of bytes that a put or a get moves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Piece {
    /// Where it starts in the local buffer.
    pub local: usize,
    /// Where it starts in the window, counted from the [`Target`](crate::Target).
    pub remote: u64,
    /// Its length in bytes.
    pub len: usize,
}

impl Piece {
    /// The most pieces that one operation takes.
    pub const MAX: usize = 1 << 24;

    /// This piece and those that follow it at a stride on each side, `count` in all.
    ///
    /// ```
    /// use tautline::Piece;
    ///
    /// // A column of 8-byte values, from a packed buffer to rows of 800 bytes.
    /// let column = Piece { local: 0, remote: 16, len: 8 }.strided(100, 8, 800);
    /// assert_eq!(column.last(), Some(Piece { local: 792, remote: 79_216, len: 8 }));
    /// ```
    pub fn strided(
        self,
        count: usize,
        local_stride: usize,
        remote_stride: u64,
    ) -> impl ExactSizeIterator<Item = Piece> + Clone {
        (0..count).map(move |step| Piece {
            local: self.local.saturating_add(step.saturating_mul(local_stride)),
            remote: self
                .remote
                .saturating_add((step as u64).saturating_mul(remote_stride)),
            len: self.len,
        })
    }
}
