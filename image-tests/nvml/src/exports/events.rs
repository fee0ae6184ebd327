//! Xid events.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;

static EVENTS_DELIVERED: AtomicUsize = AtomicUsize::new(0);

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetCreate(set: &mut usize) -> nvmlReturn_t {
    call("nvmlEventSetCreate", |machine| {
        // As with the real library, what happened before is not delivered.
        EVENTS_DELIVERED.store(machine.xid_events.len(), Ordering::Relaxed);
        note_caller("listeners");
        put(set, Some(1))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetFree(_set: usize) -> nvmlReturn_t {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceRegisterEvents(device: Handle, _types: u64, _set: usize) -> nvmlReturn_t {
    on_gpu("nvmlDeviceRegisterEvents", device, |_| Ok(()))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetWait_v2(
    _set: usize,
    event: &mut nvmlEventData_t,
    timeout_ms: u32,
) -> nvmlReturn_t {
    call("nvmlEventSetWait_v2", |machine| {
        let Some(&(index, code)) = machine
            .xid_events
            .get(EVENTS_DELIVERED.load(Ordering::Relaxed))
        else {
            thread::sleep(Duration::from_millis(timeout_ms.min(500).into()));
            return Err(TIMEOUT);
        };
        EVENTS_DELIVERED.fetch_add(1, Ordering::Relaxed);
        event.device = std::ptr::without_provenance_mut(index + 1);
        event.eventType = nvmlEventTypeXidCriticalError.into();
        event.eventData = code;
        Ok(())
    })
}
