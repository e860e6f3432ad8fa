// Shares loops among OpenMP's threads.
#pragma once

#include <omp.h>

#include <atomic>
#include <cstdint>
#include <vector>

// One thread's view of the team. Every thread must make the same calls to `share`.
class Team {
public:
    template <class Body>
    static void run(int threads, Body body) {
        std::vector<Progress> progress(2 * threads);
#pragma omp parallel num_threads(threads)
        {
            Team team(progress.data());
            body(team);
        }
    }

    // Run task(0) to task(count - 1), and wait for them all. A thread starts on a range of its own, so
    // that it reads memory in one stream. Then it helps the others, which the server's threads may delay.
    template <class Task>
    void share(int64_t count, Task task) {
        Progress* current = progress_ + size_ * (round_++ % 2);
        progress_[size_ * (round_ % 2) + rank_].taken.store(0, std::memory_order_relaxed);
        for (int step = 0; step < size_; step++) {
            int owner = (rank_ + step) % size_;
            int64_t first = count * owner / size_, length = count * (owner + 1) / size_ - first;
            std::atomic<int64_t>& taken = current[owner].taken;
            while (taken.load(std::memory_order_relaxed) < length) {
                int64_t index = taken.fetch_add(1, std::memory_order_relaxed);
                if (index < length) task(first + index);
            }
        }
#pragma omp barrier
    }

private:
    struct alignas(128) Progress {
        std::atomic<int64_t> taken{0};
    };

    explicit Team(Progress* progress) : progress_(progress) {}

    Progress* progress_;  // [2, threads]: one half is cleared while the other is in use
    int rank_ = omp_get_thread_num(), size_ = omp_get_num_threads();
    int64_t round_ = 0;
};
