//! An HTTP server that lives as long as its handle.

use std::net::TcpListener;
use std::thread::JoinHandle;

use axum::Router;
use tokio::sync::oneshot;

pub(crate) struct Server {
    pub(crate) url: String,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

pub(crate) fn loopback() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").expect("a free loopback port")
}

impl Server {
    pub(crate) fn start(listener: TcpListener, routes: Router) -> Self {
        Self::run(listener, async |listener| {
            drop(axum::serve(listener, routes).await)
        })
    }

    /// For a protocol that a router cannot speak.
    pub(crate) fn run(
        listener: TcpListener,
        serve: impl AsyncFnOnce(tokio::net::TcpListener) + Send + 'static,
    ) -> Self {
        let url = format!("http://{}", listener.local_addr().expect("a bound socket"));
        listener.set_nonblocking(true).expect("a usable socket");
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .expect("a runtime");
            runtime.block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).expect("a listener");
                tokio::select! {
                    () = serve(listener) => {}
                    _ = stopped => {}
                }
            });
        });
        let running = Some((stop, thread));
        Self { url, running }
    }
}

impl Drop for Server {
    /// Waits for the thread, so that the port refuses connections from here on.
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
