//! A count of something that many connections take shares of, such as bytes or sockets.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::Notify;

/// Clones share the count. Whoever takes a share says how high the count may go.
#[derive(Clone, Default)]
pub struct Budget(Arc<Counts>);

#[derive(Default)]
struct Counts {
    taken: AtomicUsize,
    returned: Notify,
}

/// Goes back to its budget when it is dropped.
pub struct Share {
    budget: Budget,
    amount: usize,
}

impl Budget {
    pub fn taken(&self) -> usize {
        self.0.taken.load(SeqCst)
    }

    pub fn take(&self, amount: usize) -> Share {
        self.0.taken.fetch_add(amount, SeqCst);
        Share { budget: self.clone(), amount }
    }

    pub fn take_within(&self, amount: usize, limit: usize) -> Option<Share> {
        let add = |taken: usize| taken.checked_add(amount).filter(|sum| *sum <= limit);
        self.0.taken.fetch_update(SeqCst, SeqCst, add).ok()?;
        Some(Share { budget: self.clone(), amount })
    }

    /// Waits until the amount fits.
    pub async fn wait_within(&self, amount: usize, limit: usize) -> Share {
        loop {
            let returned = self.0.returned.notified();
            if let Some(share) = self.take_within(amount, limit) {
                return share;
            }
            returned.await;
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.0.taken.fetch_sub(self.amount, SeqCst);
        self.budget.0.returned.notify_waiters();
    }
}
