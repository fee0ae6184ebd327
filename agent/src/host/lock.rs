//! Waiting for a file's lock, which the kernel offers only without a deadline.

use std::fs::{File, TryLockError};
use std::time::Duration;

use tokio::time::{Instant, sleep};

const PAUSE: Duration = Duration::from_millis(100);

/// Takes the lock, or fails with `WouldBlock` after `time_limit`. `on_wait` is called once,
/// if someone else has it.
pub async fn take(
    file: &File,
    time_limit: Duration,
    on_wait: impl FnOnce(),
) -> Result<(), TryLockError> {
    let (deadline, mut on_wait) = (Instant::now() + time_limit, Some(on_wait));
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {}
            result => return result,
        }
        if let Some(on_wait) = on_wait.take() {
            on_wait();
        }
        sleep(PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn it_waits_for_the_holder_until_the_time_limit() {
        let (path, limit) = (tempfile::NamedTempFile::new().unwrap(), PAUSE * 10);
        let [first, second] = [(); 2].map(|()| path.reopen().unwrap());
        take(&first, limit, || panic!("nobody has it"))
            .await
            .unwrap();

        let started = Instant::now();
        let refused = take(&second, limit, || ()).await;
        assert!(matches!(refused, Err(TryLockError::WouldBlock)));
        assert_eq!(started.elapsed(), limit);

        take(&second, limit, || first.unlock().unwrap())
            .await
            .unwrap();
    }
}
