//! Address vectors.

use std::ffi::{c_char, c_int};

use tautline_abi::libfabric::*;

use super::{
    Object, base, closing_with, code, copy_out, copy_text_out, count, name_at, unsupported,
};
use crate::domain::Vector;
use crate::status::ensure;

type Handle = Object<fid_av>;

static BASE: fi_ops = closing_with(close);
static OPS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert,
    insertsvc: unsupported,
    insertsym: unsupported,
    remove,
    lookup,
    straddr,
    av_set: unsupported,
};

pub(super) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_av_attr,
    vector: *mut *mut fid_av,
    context: Void,
) -> c_int {
    code(|| {
        let fi_av_attr {
            r#type: kind,
            name,
            flags,
            ..
        } = *attributes;
        ensure(
            matches!(kind, FI_AV_UNSPEC | FI_AV_MAP | FI_AV_TABLE),
            FI_EINVAL,
        )?;
        // Shared vectors, and those that report through an event queue.
        ensure(
            name.is_null() && flags & (FI_COMPLETION | FI_READ) == 0,
            FI_ENOSYS,
        )?;
        if kind == FI_AV_UNSPEC {
            (*attributes).r#type = FI_AV_TABLE;
        }
        let parent = Object::<fid_domain>::own(domain);
        let index = parent.control(|domain| Ok(domain.vectors.insert(Vector::default())))?;
        let face = fid_av {
            fid: base(FI_CLASS_AV, context, &BASE),
            ops: &OPS,
        };
        Handle::give(face, parent.sibling(index), vector)
    })
}

unsafe extern "C" fn close(vector: *mut fid) -> c_int {
    code(|| {
        Handle::own(vector).remove(FI_CLASS_AV)?;
        Handle::free(vector)
    })
}

unsafe extern "C" fn insert(
    vector: *mut fid_av,
    names: Bytes,
    len: usize,
    addresses: *mut fi_addr_t,
    flags: u64,
    errors: Void,
) -> c_int {
    let member = Handle::own(vector);
    count(member.control(|domain| {
        ensure(flags & !(FI_MORE | FI_SYNC_ERR) == 0, FI_EBADFLAGS)?;
        let mut inserted = 0;
        for at in 0..len {
            let size = member.format.size();
            let name = name_at(member.format, names.wrapping_byte_add(at * size), size);
            let address = name
                .ok()
                .flatten()
                .map(|name| domain.vectors[member.index].insert(name));
            inserted += usize::from(address.is_some());
            if !addresses.is_null() {
                *addresses.add(at) = address.unwrap_or(FI_ADDR_NOTAVAIL);
            }
            if flags & FI_SYNC_ERR != 0 {
                *errors.cast::<c_int>().add(at) = address.map_or(FI_EADDRNOTAVAIL, |_| 0);
            }
        }
        if inserted < len {
            let bad = len - inserted;
            tracing::warn!(
                "{bad} of {len} addresses are damaged, or from another provider or release"
            );
        }
        Ok(inserted)
    })) as c_int
}

unsafe extern "C" fn remove(
    vector: *mut fid_av,
    addresses: *mut fi_addr_t,
    len: usize,
    _: u64,
) -> c_int {
    let member = Handle::own(vector);
    code(|| {
        member.control(|domain| {
            (0..len).try_for_each(|at| domain.remove_address(member.index, *addresses.add(at)))
        })
    })
}

unsafe extern "C" fn lookup(
    vector: *mut fid_av,
    at: fi_addr_t,
    to: Void,
    len: *mut usize,
) -> c_int {
    let member = Handle::own(vector);
    code(|| {
        let name = member.control(|domain| domain.vectors[member.index].get(at))?;
        copy_out(&member.format.write(name).ok_or(FI_EINVAL)?, to, len);
        Ok(())
    })
}

unsafe extern "C" fn straddr(
    vector: *mut fid_av,
    name: Bytes,
    to: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    let format = Handle::own(vector).format;
    let name = name_at(format, name, format.size()).ok().flatten();
    let text = name.map_or("(not a Tautline address)".into(), |name| format.show(name));
    copy_text_out(text.as_bytes(), to, len);
    to
}
