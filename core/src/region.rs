//! Memory that the program already owns, made fit for windows and for pinning.

use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::{Arc, PoisonError};

use tautline_hw::shared::DestBuf;
use tautline_transport::memory::{Domain, Entry};
use zerocopy::{FromBytes, IntoBytes};

use crate::SharedBuffer;

/// An owner on the heap, whose bytes stay borrowed until this is dropped or taken apart.
struct Lender<T> {
    /// It goes first, so that no link takes the addresses for this region once they are freed.
    entry: Option<Entry>,
    owner: Option<NonNull<T>>,
}

// SAFETY: it is a box of `T` in all but name.
unsafe impl<T: Send> Send for Lender<T> {}

impl<T> Lender<T> {
    fn take(&mut self) -> Option<T> {
        self.entry = None;
        // SAFETY: it came from a box, and the last handle to the bytes is gone.
        self.owner
            .take()
            .map(|owner| *unsafe { Box::from_raw(owner.as_ptr()) })
    }
}

impl<T> Drop for Lender<T> {
    fn drop(&mut self) {
        self.take();
    }
}

/// The program's own memory, registered once for all endpoints and peers: a `Vec`, a mapped file,
/// huge pages, or anything else that lends a slice of plain numbers.
///
/// It dereferences to a [`SharedBuffer`], so operations take [slices](SharedBuffer::slice) of it and
/// [`Endpoint::register`](crate::Endpoint::register) opens windows onto it. An endpoint's NIC pins
/// it on first use and keeps it pinned. That gives peers nothing: only a window does. Over `shm`, a
/// writable window is served by its owner's endpoint, also between calls.
///
/// ```
/// use tautline::{Access, Config, Region, Target};
///
/// let mut endpoint = Config::new().providers("shm").open()?;
/// let mut region = Region::new(vec![0f32; 1024]);
/// let key = endpoint.register(&region, Access::Write);
///
/// let owner = endpoint.peer(&endpoint.address())?;
/// endpoint.put(Target::new(owner, key).at(4), &1.5f32.to_ne_bytes())?;
/// assert!(region.get_mut().is_none(), "the window is open");
///
/// endpoint.revoke(key);
/// assert_eq!(region.get_mut().unwrap()[1], 1.5);
/// let vector: Vec<f32> = region.into_inner().unwrap();
/// # Ok::<(), tautline::Error>(())
/// ```
pub struct Region<T, E = u8> {
    all: SharedBuffer,
    holds: PhantomData<fn(T, E) -> T>,
}

impl<T: AsMut<[E]> + Send + 'static, E: FromBytes + IntoBytes> Region<T, E> {
    /// Takes over the memory's owner. Nothing is copied.
    pub fn new(owner: T) -> Self {
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        let mut lender = Lender {
            entry: None,
            owner: Some(owner),
        };
        // SAFETY: nothing else touches the owner until the lender gives it up.
        let bytes = DestBuf::from(unsafe { owner.as_mut() }.as_mut().as_mut_bytes());
        // SAFETY: the owner's bytes stay borrowed, and so in place, for as long as the lender.
        let all = unsafe {
            lender.entry = Some(Domain::get().add(bytes));
            SharedBuffer::new(bytes.as_ptr(), bytes.len(), lender)
        };
        Self {
            all,
            holds: PhantomData,
        }
    }

    /// The memory as an ordinary slice, unless a window, an operation or a slice still has it. It
    /// stays pinned, also for the calls that borrow from it.
    pub fn get_mut(&mut self) -> Option<&mut [E]> {
        Arc::get_mut(&mut self.all.lease)?;
        // SAFETY: no other handle exists, so no peer or device writes to the bytes.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.all.as_ptr(), self.all.len()) };
        <[E]>::mut_from_bytes(bytes).ok()
    }

    /// Gives the owner back.
    ///
    /// # Errors
    ///
    /// The region, if a window, an operation or a slice still has it.
    pub fn into_inner(mut self) -> Result<T, Self> {
        let lease = Arc::get_mut(&mut self.all.lease);
        let lender = lease.map(|lease| {
            lease
                .owner
                .get_mut()
                .unwrap_or_else(PoisonError::into_inner)
        });
        lender
            .and_then(|lender| lender.downcast_mut::<Lender<T>>()?.take())
            .ok_or(self)
    }
}

impl<T, E> Deref for Region<T, E> {
    type Target = SharedBuffer;

    fn deref(&self) -> &SharedBuffer {
        &self.all
    }
}

impl<T, E> std::fmt::Debug for Region<T, E> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Region")
            .field("len", &self.all.len())
            .finish()
    }
}
